/* Runs a model on one batch of zeros, and prints where its first output is largest.
 *
 *     cc classify.c $(pkg-config --cflags --libs kiln) -o classify && ./classify model.kiln */
#include <kiln/kiln.h>
#include <stdio.h>
#include <stdlib.h>

static size_t count_of(int rank, const int64_t *dims)
{
    return rank > 0 ? (size_t)dims[0] * count_of(rank - 1, dims + 1) : 1;
}

int main(int argc, char **argv)
{
    kiln_error err = {"give a model with one FP32 input and FP32 outputs"};
    kiln_engine *engine = NULL;
    kiln_context *context = NULL;
    const kiln_tensor *outputs = NULL;

    if (argc == 2 && !kiln_engine_load(argv[1], NULL, &engine, &err) && !kiln_context_create(engine, &context, &err)) {
        const kiln_port *port = kiln_engine_input(engine, 0);
        float *pixels = calloc(count_of(port->rank, port->opt_dims), sizeof *pixels);
        kiln_context_run(context, &(kiln_tensor){KILN_F32, port->rank, port->opt_dims, pixels}, 1, &outputs, &err);
        free(pixels);
    }
    const int has_scores = outputs && outputs->type == KILN_F32;
    if (has_scores) {
        const float *scores = outputs->data; /* valid until the context's next run */
        size_t best = 0;
        for (size_t i = 0; i < count_of(outputs->rank, outputs->dims); i++)
            best = scores[i] > scores[best] ? i : best;
        printf("%s[%zu] is the largest, on %s\n", kiln_engine_output(engine, 0)->name, best,
               kiln_engine_device(engine));
    } else {
        fprintf(stderr, "%s\n", err.message);
    }
    kiln_context_destroy(context);
    kiln_engine_destroy(engine);
    return !has_scores;
}
