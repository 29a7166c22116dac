"""The program that runs on every machine. It is sent over SSH, so it uses only the standard library of Python 3.10."""
