"""`fused_decode`: a decoder layer's pass for a decode step's rows, with one kernel between two multiplications.

vLLM's own pass mixes the residual streams, normalizes, embeds positions and routes in kernels of their own, and each
EXL3 matrix adds two more. Here they are fused, and each lets the next matrix fetch its weights meanwhile. Attention
itself, the compressors, the indexers and Engram stay vLLM's. This follows the model of the tested release.
"""
