"""Tables, charts, pages, the terminal and output files, for any command's report."""
