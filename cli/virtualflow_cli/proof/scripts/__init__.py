"""What `virtualflow prove` runs in processes of their own. Each reports by appending JSON lines to a file."""
