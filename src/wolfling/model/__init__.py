"""The one view of a user's model: its layers, copies of it, and what it does when it runs."""
