"""What a user hands us, as one type: a function, its weights and what it sees."""
