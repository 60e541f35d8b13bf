"""The estimates, predictions and warnings that make draws into a `Result`."""
