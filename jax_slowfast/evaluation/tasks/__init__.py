"""What each benchmark is: its harness tasks, its rows, and what counts as a right answer."""
