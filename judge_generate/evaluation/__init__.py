"""What a judge costs in quality."""
