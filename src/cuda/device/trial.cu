/* What kiln doctor compiles and runs. Each thread of one block writes the square of its number. */
struct Arguments {
    unsigned *squares;
};

extern "C" __global__ void kernel(Arguments arguments)
{
    arguments.squares[threadIdx.x] = threadIdx.x * threadIdx.x;
}
