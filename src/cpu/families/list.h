/* Every family of CPU kernels. For each kind of work the most specialized comes first, and the fallback last.
 * Whoever includes this defines FAMILY. */
FAMILY(depthwise)
FAMILY(onednn_int8)
FAMILY(onednn)
FAMILY(sgemm)
FAMILY(integers)
FAMILY(plain_product)

FAMILY(attention)
FAMILY(map)
FAMILY(reduce)
FAMILY(recurrent)
FAMILY(routine)
FAMILY(custom)
