"""What is sent and when: synthetic prompts, the user's prompts and traces, and arrival times."""
