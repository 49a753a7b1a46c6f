"""How large an input may be. Each limit is far above real use; docs/limits.md states them."""

MIB = 2**20

DOCUMENT = 256 * MIB  # a line or a record. A text file is read in pieces, and has no limit
EXPANSION = 200  # times the bytes read from a file, where text compresses 3 to 10 times
FREE_EXPANSION = 16 * MIB  # below which any ratio is harmless
CONFIG = 4 * MIB
CONFIG_VALUES = 100_000  # with every alias written out
CONFIG_DEPTH = 20
LAYERS = 10_000  # the parameter table lists each
TENSOR_HEADER = 32 * MIB
TEMPLATE_SECONDS = 5  # of CPU time, for one conversation
TEMPLATE_MEMORY = 1024 * MIB
