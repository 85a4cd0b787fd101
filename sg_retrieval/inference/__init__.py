"""Inference in a pairwise CRF whose variables are query objects and whose states are a photo's boxes.

The API is `problem` (input and output arrays), `options`, `solve`, `top_k`, `sum_product` and `alternatives`.
It is implemented by `solvers` (MAP algorithms), `factors` (edge scores) and `simd` (vector arithmetic).
"""
