"""Text files and workbooks to columns, for measured data and for simulator outputs."""
