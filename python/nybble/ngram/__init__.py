"""Tables of hashed n-gram embeddings, which are too large for a GPU and stay in their files."""

from nybble.ngram.ids import ngram_ids as ngram_ids
from nybble.ngram.server import NgramServer as NgramServer
from nybble.ngram.table import NgramTable as NgramTable
