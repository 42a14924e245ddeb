"""Sweeps: an experiment file's jobs, where each stands, and running them here or on Slurm."""
