"""Other engines that decode with a judge."""
