"""`bin`, which nanoGPT reads: the bare ids, as uint16 where the vocabulary fits and else as uint32."""

from tokloom.export.streams import StreamFormat

NANOGPT = StreamFormat("bin")
