/* Compares the header of a safetensors file with the tensors that a recipe needs.
 *
 * The file is the header's length in 8 bytes, the header as JSON, and the tensors' bytes. */
#include "loading.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LONGEST_HEADER = 100 << 20, PIECE = 1 << 12 };

/* After a fault it stays where it is, and takes nothing more. */
typedef struct {
  char *at;
  bool is_bad;
} Json;

typedef struct {
  const char *name, *type;
  char shape[256];
  uint64_t start, end;
} Listed;

#define REFUSE(...) (snprintf(why, WHY_BYTES, __VA_ARGS__), false)

bool tilestep_read(int file, void *to, uint64_t bytes, uint64_t offset) {
  for (uint64_t done = 0; done < bytes;) {
    ssize_t count = pread(file, (char *)to + done, bytes - done, offset + done);
    if (count > 0) done += count;
    else if (!count || errno != EINTR) return false;
  }
  return true;
}

static bool takes(Json *json, char mark) {
  json->at += strspn(json->at, " \t\r\n");
  return !json->is_bad && *json->at == mark && ++json->at;
}

static void expect(Json *json, char mark) { json->is_bad |= !takes(json, mark); }

/* Whether a list or an object has another member, after so many. */
static bool has_more(Json *json, int count, char open, char close) {
  if (!count) expect(json, open);
  if (takes(json, close)) return false;
  if (count) expect(json, ',');
  return !json->is_bad;
}

static uint64_t number(Json *json) {
  json->at += strspn(json->at, " \t\r\n");
  uint64_t value = 0, digits = strspn(json->at, "0123456789");
  json->is_bad |= !digits || digits > 18;
  while (!json->is_bad && digits--) value = 10 * value + *json->at++ - '0';
  return value;
}

static uint32_t code_unit(Json *json) {
  char digits[5] = {0};
  if ((json->is_bad |= strspn(json->at, "0123456789abcdefABCDEF") < 4)) return 0;
  memcpy(digits, json->at, 4);
  json->at += 4;
  return strtoul(digits, NULL, 16);
}

static char *put_utf8(char *to, uint32_t code) {
  int further = (code > 0x7f) + (code > 0x7ff) + (code > 0xffff);
  *to++ = (further ? 0xff80 >> further : 0) | code >> 6 * further;
  while (further--) *to++ = 0x80 | (code >> 6 * further & 0x3f);
  return to;
}

/* It is unescaped where it lies. */
static const char *string(Json *json) {
  static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
  expect(json, '"');
  char *start = json->at, *to = start;
  while (!(json->is_bad |= !*json->at)) {
    char next = *json->at++;
    if (next == '"') return *to = 0, start;
    if (next != '\\') {
      *to++ = next;
    } else if (*json->at && strchr(letters, *json->at)) {
      *to++ = meanings[strchr(letters, *json->at++) - letters];
    } else {
      expect(json, 'u');
      uint32_t code = code_unit(json);
      if (code >> 10 == 0x36 && takes(json, '\\') && takes(json, 'u'))
        code = 0x10000 + ((code & 0x3ff) << 10 | (code_unit(json) & 0x3ff));
      if (!(json->is_bad |= !code)) to = put_utf8(to, code);
    }
  }
  return "";
}

static const char *key(Json *json) {
  const char *name = string(json);
  expect(json, ':');
  return name;
}

static void read_shape(Json *json, Listed *listed) {
  char *to = listed->shape, *end = to + sizeof listed->shape - 24;
  *to++ = '[';
  for (int i = 0; has_more(json, i, '[', ']') && !(json->is_bad |= to > end); i++)
    to += sprintf(to, i ? ",%lu" : "%lu", number(json));
  strcpy(to, "]");
}

static void read_listed(Json *json, Listed *listed) {
  for (int i = 0; has_more(json, i, '{', '}'); i++) {
    const char *field = key(json);
    if (!strcmp(field, "dtype")) {
      listed->type = string(json);
    } else if (!strcmp(field, "shape")) {
      read_shape(json, listed);
    } else {
      json->is_bad |= strcmp(field, "data_offsets") != 0;
      expect(json, '['), listed->start = number(json);
      expect(json, ','), listed->end = number(json);
      expect(json, ']');
    }
  }
}

static const char *read_structure(Json *json) {
  const char *structure = NULL;
  if (takes(json, 'n')) expect(json, 'u'), expect(json, 'l'), expect(json, 'l');
  else
    for (int i = 0; has_more(json, i, '{', '}'); i++) {
      const char *name = key(json), *value = string(json);
      if (!strcmp(name, "tilestep.structure")) structure = value;
    }
  return structure;
}

static int64_t number_of(const Recipe *recipe, const char *name) {
  for (int64_t low = 0, high = recipe->tensor_count; low < high;) {
    int64_t middle = (low + high) / 2;
    int order = strcmp(name, text_at(recipe, recipe->tensors[middle].name));
    if (!order) return middle;
    if (order < 0) high = middle;
    else low = middle + 1;
  }
  return -1;
}

/* As `digest_of` in recipe.py. */
static bool has_digest(const Tensor *tensor, int file, uint64_t offset) {
  uint64_t words[PIECE], sum = 0, place = 0;
  for (uint64_t left = tensor->bytes; left;) {
    uint64_t bytes = left < sizeof words ? left : sizeof words, count = (bytes + 7) / 8;
    words[count - 1] = 0;
    if (!tilestep_read(file, words, bytes, offset)) return false;
    for (uint64_t i = 0; i < count; i++) sum += scrambled(words[i] + scrambled(++place));
    left -= bytes, offset += bytes;
  }
  return sum == tensor->digest;
}

static bool fits(const Recipe *recipe, const Tensor *tensor, const Listed *listed, uint64_t room,
                 char *why) {
  const char *type = text_at(recipe, tensor->type), *shape = text_at(recipe, tensor->shape);
  if (strcmp(listed->type, type) || strcmp(listed->shape, shape))
    return REFUSE("the tensor '%.400s' is %.16s %s, and must be %s %s", listed->name, listed->type,
                  listed->shape, type, shape);
  if (listed->end - listed->start != (uint64_t)tensor->bytes || listed->start > listed->end ||
      listed->end > room)
    return REFUSE("the tensor '%.400s' is cut short or has the wrong length", listed->name);
  return true;
}

/* The tensors' bytes lie from `base` to `size`. */
static bool compare(const Recipe *recipe, Json *json, uint64_t base, uint64_t size,
                    bool needs_built_in, uint64_t *offsets, char *why) {
  const char *structure = NULL, *stranger = NULL;
  for (int i = 0; has_more(json, i, '{', '}'); i++) {
    Listed listed = {key(json), ""};
    if (!strcmp(listed.name, "__metadata__")) {
      structure = read_structure(json);
      continue;
    }
    read_listed(json, &listed);
    int64_t own = number_of(recipe, listed.name);
    if (json->is_bad || own < 0) stranger = listed.name;
    else if (offsets[own]) return REFUSE("the tensor '%.400s' is there twice", listed.name);
    else if (!fits(recipe, recipe->tensors + own, &listed, size - base, why)) return false;
    else offsets[own] = base + listed.start;
  }
  if (json->is_bad) return REFUSE("this is no safetensors file: its header is damaged");
  for (int64_t i = 0; i < recipe->tensor_count; i++)
    if (!offsets[i] && (needs_built_in || !recipe->tensors[i].is_built_in))
      return REFUSE("the tensor '%.400s' is missing", text_at(recipe, recipe->tensors[i].name));
  if (stranger) return REFUSE("the model has no tensor '%.400s'", stranger);
  if (structure && strcmp(structure, text_at(recipe, recipe->structure)))
    return REFUSE("it is for a model with other nodes or attributes; build a library for that one");
  return true;
}

bool tilestep_find_tensors(const Recipe *recipe, int file, uint64_t size, bool needs_built_in,
                           uint64_t *offsets, char *why) {
  uint64_t length;
  if (!tilestep_read(file, &length, 8, 0) || length > LONGEST_HEADER || 8 + length > size)
    return REFUSE("this is no safetensors file, or its header is cut short");
  char *header = calloc(length + 1, 1);
  bool is_good = header && tilestep_read(file, header, length, 8)
                     ? compare(recipe, &(Json){header}, 8 + length, size, needs_built_in, offsets, why)
                     : REFUSE("its header cannot be read");
  free(header);
  for (int64_t i = 0; is_good && i < recipe->tensor_count; i++) {
    const Tensor *tensor = recipe->tensors + i;
    if (tensor->is_built_in && offsets[i] && !has_digest(tensor, file, offsets[i]))
      return REFUSE("the tensor '%.400s' has changed, but it is built into the library; build that "
                    "again", text_at(recipe, tensor->name));
  }
  return is_good;
}
