"""What the two data sets differ in, and the test for it."""
