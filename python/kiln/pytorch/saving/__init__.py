"""The file of a compiled module. Reading one runs nothing that it holds."""
