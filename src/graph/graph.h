/* A model at the level of ONNX: named values, and nodes that apply operators to them. All of it lives in one arena. */
#pragma once

#include "base/bounds.h"
#include "base/containers.h"
#include "base/tensor.h"

typedef struct Graph Graph;
typedef struct Node Node;

/* A shape as a model declares it. */
typedef struct DeclaredShape {
    bool has_rank;
    Shape shape;                   /* an extent that is not fixed is -1 */
    const char *symbols[MAX_RANK]; /* its name, if it has one */
} DeclaredShape;

bool declared_shape_accepts(const DeclaredShape *declared, const Shape *shape);
/* Such as "[batch, 3, ?, ?]". */
ShapeText declared_shape_text(const DeclaredShape *declared);

typedef struct Value {
    const char *name;
    int id;     /* unique in the model, below model->value_count, and kept by model_clone */
    DType type; /* KILN_NO_TYPE until it is declared or inferred */
    DeclaredShape declared;
    const Tensor *constant;      /* of an initializer. Constant nodes are read as initializers. */
    const Tensor *default_value; /* of an optional input, which may be an initializer too: see defaults.h */
    Node *producer;              /* null for inputs and initializers */
    const void *source;          /* what the reader found, so that the writer can keep fields that kiln does not know */
} Value;

typedef VEC(Value *) Values;

/* Numbered as in ONNX. */
typedef enum AttributeKind {
    ATTRIBUTE_FLOAT = 1,
    ATTRIBUTE_INT = 2,
    ATTRIBUTE_STRING = 3,
    ATTRIBUTE_TENSOR = 4,
    ATTRIBUTE_GRAPH = 5,
    ATTRIBUTE_FLOATS = 6,
    ATTRIBUTE_INTS = 7,
    ATTRIBUTE_STRINGS = 8,
} AttributeKind;

/* A single float, integer or string is a list of one. */
typedef struct Attribute {
    const char *name;
    AttributeKind kind;
    int count;
    const float *floats;
    const int64_t *ints;
    const char *const *strings;
    const Tensor *tensor;
    Graph *graph;
} Attribute;

typedef struct Property {
    const char *key, *value;
} Property;

struct Node {
    const char *name; /* never empty, and unique in the model */
    const char *op_type;
    const char *domain;     /* "" for the standard operators */
    const char *respelled;  /* what the file called it, if that was another tool's operator; not kept by model_clone */
    const char *part_of;    /* the op_type of the file's node, if that was written out as several */
    Values inputs, outputs; /* an optional one that is left out is null */
    VEC(Attribute) attributes;
    VEC(Property) metadata;
    const struct Operator *custom; /* if a plug-in defines it */
    Node *previous, *next;
    const void *source;
};

/* Nodes are in an order in which they can run. A nested graph points straight at the outer values that it captures. */
struct Graph {
    const char *name;
    Values inputs;          /* that must be given */
    Values optional_inputs; /* of the main graph: those with a default */
    Values outputs;
    Values initializers;
    Node *first, *last;
    const void *source;
};

/* An input that a context keeps between runs, and the output that replaces it: see state.h. */
typedef struct StatePair {
    const char *input, *output;
    int axis;         /* along which it grows, or -1 */
    int64_t capacity; /* of that axis; zero for no limit */
} StatePair;

/* The model's own functions are inlined as it is read. */
typedef struct Model {
    Arena *arena;
    const char *path; /* for messages */
    Graph *graph;
    int opset; /* of the standard operators */
    int value_count;
    Table names; /* of values and nodes, so that new ones can be made unique */
    const void *source;
    Bounds bounds;       /* on whatever is done with it */
    Names data_files;    /* that hold its external data */
    Names frozen_inputs; /* once optional inputs, and now plain constants */
    VEC(StatePair) states;
} Model;

/* ---- Reading nodes. A missing attribute, or one of another kind, gives null or the fallback. ---- */

bool node_is(const Node *node, const char *standard_op_type);
/* `op_types` has a space before and after each, as in " Add Sub ". */
bool node_is_any(const Node *node, const char *op_types);
bool values_contain(const Values *values, const Value *value);
/* The index of the value of that name, or -1. */
int values_find(const Values *values, const char *name);
Names value_names(Arena *arena, const Values *values);
Table graph_nodes_by_name(Arena *arena, const Graph *graph);
/* Null if it is left out or past the end. */
Value *node_input(const Node *node, int index);
Value *node_output(const Node *node, int index);
/* The value of an input that is an initializer; otherwise null. */
const Tensor *node_constant(const Node *node, int index);
const Attribute *node_attribute(const Node *node, const char *name, AttributeKind kind);
int64_t node_int(const Node *node, const char *name, int64_t fallback);
float node_float(const Node *node, const char *name, float fallback);
const char *node_string(const Node *node, const char *name, const char *fallback);

/* ---- Editing. Names get a suffix if they are taken. ---- */

typedef enum NameKind { NAME_OF_VALUE = 'v', NAME_OF_NODE = 'n' } NameKind;

bool model_has_name(const Model *model, NameKind kind, const char *name);
/* Returns the name, or one like it that was free, and marks that as taken. */
const char *model_claim_name(Model *model, NameKind kind, const char *name);

Model *model_create(Arena *arena, int opset);
/* Shares the tensors and the reader's messages, so `model` must outlive the clone. */
Model *model_clone(Arena *arena, const Model *model);
Value *model_add_value(Model *model, const char *name, DType type);
/* Borrows the tensor's data. */
Value *graph_add_initializer(Model *model, Graph *graph, const char *name, const Tensor *tensor);
/* A standard node with no inputs or outputs yet, placed before `before`, or last if that is null. */
Node *graph_add_node(Model *model, Graph *graph, Node *before, const char *op_type, const char *name);
void graph_remove_node(Graph *graph, Node *node);
/* Puts back a node that was removed, in the same way. */
void graph_insert_node(Graph *graph, Node *before, Node *node);
/* False once the node has been removed. */
bool graph_holds_node(const Graph *graph, const Node *node);
void node_add_input(Model *model, Node *node, Value *value);
/* Any inputs before it that the node lacks are left out. */
void node_set_input(Model *model, Node *node, int index, Value *value);
void node_add_output(Model *model, Node *node, Value *value);
/* These replace an attribute of the same name. */
void node_set_attribute(Model *model, Node *node, Attribute attribute);
void node_set_int(Model *model, Node *node, const char *name, int64_t value);
void node_remove_attribute(Node *node, const char *name);
/* Removes the nodes and initializers that no output needs, in nested graphs too. */
void model_remove_dead(Model *model);

/* ---- Checking ---- */

/* Puts the node's name and operator before the message of a failure, and returns `status` either way. */
Status add_node_context(Error *err, Status status, const Node *node);
/* Every value is defined once, before its uses and in their scope. */
Status model_verify(const Model *model, Error *err);
void model_print(const Model *model, Text *text);
