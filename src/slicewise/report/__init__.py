"""What a user sees: in the terminal, on a page or in a spreadsheet."""
