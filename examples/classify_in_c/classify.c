// Says what is in each photo, with a ResNet-50 that `snell build` has compiled. No Python runs.
//
// usage: classify FOLDER IMAGE...
// The folder has resnet50.weights and labels.txt. A photo is taken as it is stored, and not turned
// as its EXIF data may ask.

#include <stdio.h>
#include <string.h>

#define STB_IMAGE_IMPLEMENTATION
#include <stb/stb_image.h>

#include "resnet50.h"

enum { SIDE = 224, LABELS = 1000, LONGEST_LABEL = 256, SHOWN = 3 };
static const double KEPT = 0.875;  // of the shorter side, as in the model's training

static float pixels[SIDE][SIDE][3], chances[LABELS];
static char labels[LABELS][LONGEST_LABEL];

// The middle square. Each of its pixels is the mean of those that it covers, on white.
static void crop(const unsigned char *rgba, int width, int height) {
  double side = KEPT * (width < height ? width : height), step = side / SIDE;
  for (int row = 0; row < SIDE; row++)
    for (int column = 0; column < SIDE; column++) {
      double top = (height - side) / 2 + row * step, left = (width - side) / 2 + column * step;
      double sums[3] = {0}, count = 0;
      for (int y = top; y == (int)top || y < (int)(top + step); y++)
        for (int x = left; x == (int)left || x < (int)(left + step); x++, count++) {
          const unsigned char *own = rgba + 4 * ((size_t)y * width + x);
          for (int n = 0; n < 3; n++) sums[n] += 255 + (own[n] - 255) * own[3] / 255.0;
        }
      for (int n = 0; n < 3; n++) pixels[row][column][n] = sums[n] / count;
    }
}

static int read_labels(const char *path) {
  FILE *file = fopen(path, "r");
  if (!file) return perror(path), 0;
  int count = 0;
  while (count < LABELS && fgets(labels[count], LONGEST_LABEL, file)) count++;
  fclose(file);
  if (count < LABELS) fprintf(stderr, "%s has too few lines\n", path);
  return count == LABELS;
}

static int classify(resnet50 *model, const char *path) {
  int width, height, channels;
  unsigned char *rgba = stbi_load(path, &width, &height, &channels, 4);
  if (!rgba) return fprintf(stderr, "Can't read %s: %s\n", path, stbi_failure_reason()), 0;
  crop(rgba, width, height);
  stbi_image_free(rgba);
  if (resnet50_main(model, **pixels, chances)) return fprintf(stderr, "%s\n", resnet50_error()), 0;
  printf("%s\n", path);
  for (int shown = 0; shown < SHOWN; shown++) {
    int best = 0;
    for (int n = 0; n < LABELS; n++) best = chances[n] > chances[best] ? n : best;
    printf("%7.1f%%  %s", 100 * chances[best], labels[best]);
    chances[best] = -1;
  }
  return 1;
}

int main(int count, char **arguments) {
  if (count < 3) return fprintf(stderr, "usage: classify FOLDER IMAGE...\n"), 2;
  char path[4096];
  snprintf(path, sizeof path, "%s/labels.txt", arguments[1]);
  if (!read_labels(path)) return 1;
  snprintf(path, sizeof path, "%s/resnet50.weights", arguments[1]);
  resnet50 *model = resnet50_open(path, 0);
  if (!model) return fprintf(stderr, "%s\n", resnet50_error()), 1;
  int status = 0;
  for (int n = 2; n < count; n++) status |= !classify(model, arguments[n]);
  resnet50_close(model);
  return status;
}
