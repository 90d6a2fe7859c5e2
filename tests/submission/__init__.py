"""What happens when a job is submitted: options, sizing, plans and each task's variables."""
