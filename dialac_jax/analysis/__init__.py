"""Every number and verdict, one topic in each file. It reads results, and plays nothing."""
