/* Every family of GPU kernels. For each kind of work the most specialized comes first, and the fallback last.
 * Whoever includes this defines FAMILY. */
FAMILY(depthwise)
FAMILY(wgmma_persistent)
FAMILY(wgmma_resident)
FAMILY(wgmma_small)
FAMILY(wgmma_patches)
FAMILY(mma)
FAMILY(plain_product)

FAMILY(attention_wgmma)
FAMILY(attention_mma)
FAMILY(attention_tiny)
FAMILY(plain_attention)
FAMILY(survey)

FAMILY(recurrent_mma)
FAMILY(recurrent_fma)

FAMILY(transpose)
FAMILY(map)
FAMILY(reduce)
FAMILY(scan)
FAMILY(scatter)
FAMILY(select)
FAMILY(merge)
FAMILY(suppress)
FAMILY(custom)
