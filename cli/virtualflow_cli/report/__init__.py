"""The page that `virtualflow report` writes."""
