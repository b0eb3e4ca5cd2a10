"""Gets models trained and observed, wherever they run, and keeps what was observed."""
