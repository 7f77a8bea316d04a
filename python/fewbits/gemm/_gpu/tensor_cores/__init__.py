"""The families that use tensor cores. Each is composed of three parts, as its kernel is.

1. An `Operands` (operands.py) says how A and B are read. There are three ways:

       plain       as they are: int8, fp8, bfloat16 or float16
       widened     as 16-bit parts or 8-bit digits, which another kernel writes first (forms.py)
       decoding    with B in any format of up to 8 bits, decoded in registers (decoder.py)

   In a convolution one of them is also gathered (patches.py).

2. The math multiplies one stage of those operands. It knows the tiles that are worth
   trying, their registers and the cost of a step (wgmma_math.py and mma_sync.py).

3. The main loop is the `Family`. It owns the stages, the grid and the launch (wgmma.py and
   mma_sync.py). Both main loops end in the same epilogue (epilogue.py).

`choice.FAMILIES` lists the combinations.
"""
