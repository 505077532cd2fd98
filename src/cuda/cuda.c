#include "cuda/cuda.h"
const Backend cuda_backend;
bool cuda_is_present(void)
{
    return false;
}
