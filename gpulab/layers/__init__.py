"""The layers, and the search code that they share. They import only torch, NumPy and Warp."""
