#include "graph/hash.h"

#include "graph/rewrite.h"

void hash_tensor(uint64_t *hash, const Tensor *tensor)
{
    *hash = hash_bytes(tensor->data, tensor_bytes(tensor), shape_hash(&tensor->shape, *hash));
    tensor_drop_pages(tensor);
}

/* The printed model has neither its weights nor every digit of its attributes. */
static Status hash_node(void *hash, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    for (int i = 0; i < node->inputs.count; i++) {
        const Value *input = node->inputs.items[i];
        if (input && (input->constant || input->default_value))
            hash_tensor(hash, input->constant ? input->constant : input->default_value);
    }
    for (int i = 0; i < node->attributes.count; i++) {
        const Attribute *attribute = &node->attributes.items[i];
        if (attribute->tensor)
            hash_tensor(hash, attribute->tensor);
        if (attribute->floats || attribute->ints)
            hash_tensor(hash, &(Tensor){attribute->ints ? KILN_I64 : KILN_F32, SHAPE(attribute->count),
                                        attribute->ints ? (void *)attribute->ints : (void *)attribute->floats});
    }
    return KILN_OK;
}

uint64_t model_hash(Arena *arena, const Model *model, const char *context)
{
    Text text = text_create(arena);
    text_format(&text, "%s", context);
    model_print(model, &text);
    uint64_t hash = hash_bytes(text.chars, text.length, 0);
    graph_visit(model->graph, hash_node, &hash, &(Error){0});
    return hash;
}
