"""What training maximises. Each has its own folder."""
