"""What earlier releases stored, brought up to date: a module a format. Other code knows only the current form."""
