"""What a run leaves behind: its folder, checkpoint and report."""
