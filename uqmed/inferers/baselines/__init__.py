"""The methods that the two papers compare theirs with."""
