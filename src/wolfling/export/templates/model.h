/* ${name}: a model that wolfling exported for the target '${target}'.
 *
 * Link with lib${name}${suffix}, or with ${name}.o, -lm and -pthread. The library has no state, so any
 * number of threads may share a model, each with its own workspace. A function that returns an int
 * returns 0, or else a status for ${name}_error.
 *
${tensors}
 */
#ifndef WOLFLING_${name}_H
#define WOLFLING_${name}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { ${name}_inputs = ${inputs}, ${name}_outputs = ${outputs} };

/* The types of entries. A bool takes one byte. */
enum { ${dtypes} };

/* An array whose entries lie in C's order, without gaps. */
typedef struct {
    void *data;
    int64_t dtype;
    int64_t rank;
    int64_t shape[${max_rank}];
} ${name}_tensor;

/* Only ${name}_open may fill this in. */
typedef struct {
    const void *weights;
    uint64_t seal;
} ${name}_model;

/* Check the processor, and the contents of weights.bin. Those must stay unchanged while the model
 * is in use. They are read fastest at a multiple of 64 bytes, where mmap puts them. */
int ${name}_open(${name}_model *model, const void *weights, size_t bytes);

/* Check the inputs' types and shapes. Fill in those of the outputs, and the workspace's size. */
int ${name}_plan(const ${name}_tensor *inputs, int threads, ${name}_tensor *outputs, size_t *bytes);

/* Run the model on up to that many threads, into outputs as ${name}_plan described them. They must
 * not overlap the inputs or the workspace. After an error, their data mean nothing. */
int ${name}_run(const ${name}_model *model, const ${name}_tensor *inputs, int threads,
    ${name}_tensor *outputs, void *workspace, size_t bytes);

/* Return a sentence in UTF-8 that explains a status. */
const char *${name}_error(int status);

#ifdef __cplusplus
}
#endif
#endif
