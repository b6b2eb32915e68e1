/* Runs an exported model on rows of numbers, and prints a row of outputs for each.
 *
 * Export any model that takes one float32 input of (batch, features), to a folder `classifier`:
 *
 *     wf.export(model, torch.randn(1, 3), "classifier")
 *
 * Then:
 *
 *     cc run_export.c classifier/classifier.o -I classifier -lm -pthread -o run_export
 *     echo 0.5 -1 2 | ./run_export classifier/weights.bin 3
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "classifier.h"

enum { THREADS = 2, MOST_NUMBERS = 1 << 16 };

static void fail(const char *reason) {
    fprintf(stderr, "%s\n", reason);
    exit(1);
}

static void check(int status) {
    if (status) fail(classifier_error(status));
}

int main(int argc, char **argv) {
    if (argc != 3 || atoi(argv[2]) < 1) fail("Usage: run_export WEIGHTS FEATURES < NUMBERS");

    /* Map the weights, and open the model once. */
    struct stat about;
    int file = open(argv[1], O_RDONLY);
    if (file < 0 || fstat(file, &about)) fail("The weights cannot be read.");
    void *weights = mmap(NULL, about.st_size, PROT_READ, MAP_SHARED, file, 0);
    if (weights == MAP_FAILED) fail("The weights cannot be mapped.");
    classifier_model model;
    check(classifier_open(&model, weights, about.st_size));

    /* Describe the input. */
    static float numbers[MOST_NUMBERS];
    int count = 0, features = atoi(argv[2]);
    while (count < MOST_NUMBERS && scanf("%f", &numbers[count]) == 1) count++;
    if (count % features || count == MOST_NUMBERS) fail("Give complete rows, and not too many.");
    classifier_tensor input = {numbers, classifier_float32, 2, {count / features, features}};

    /* Ask for the shape of the output and the size of the workspace, and run. */
    classifier_tensor output;
    size_t bytes;
    check(classifier_plan(&input, THREADS, &output, &bytes));
    int64_t rows = output.shape[0], columns = output.shape[1];
    float *results = malloc(rows * columns * sizeof(float));
    void *workspace = malloc(bytes);
    output.data = results;
    check(classifier_run(&model, &input, THREADS, &output, workspace, bytes));

    for (int64_t i = 0; i < rows * columns; i++)
        printf("%.9g%c", results[i], (i + 1) % columns ? ' ' : '\n');
    free(workspace);
    free(results);
    return 0;
}
