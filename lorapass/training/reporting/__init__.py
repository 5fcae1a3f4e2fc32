"""What a run tells: its progress, its plot, its model card and its event files."""
