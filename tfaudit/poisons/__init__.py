"""Builds the records that two neighbouring data sets differ in, and the test for them."""
