"""Reads the file formats that data comes in, and other tools' ways of writing messages and tokens."""
