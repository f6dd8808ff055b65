"""Any data file to rows, tables and images."""
