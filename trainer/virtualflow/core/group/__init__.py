"""The workers that train together, and how a newcomer catches up with them."""
