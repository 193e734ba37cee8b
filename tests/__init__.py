import ctypes
import os

# conda-forge's FFmpeg, which torchcodec runs on, needs its own C++ library, and the first to be loaded wins.
if ffmpeg := os.environ.get("TOKLOOM_TEST_FFMPEG"):
    ctypes.CDLL(f"{ffmpeg}/lib/libstdc++.so.6")
