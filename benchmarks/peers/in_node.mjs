// For each length, prints the milliseconds of snell's MiniLM and of onnxruntime-web's, which take
// turns. usage: node in_node.mjs MODEL.onnx LENGTH...

import { readFileSync } from "node:fs";
import * as ort from "onnxruntime-web";
import { open } from "./minilm.mjs";

const [TURNS, CALLS, WARM_CALLS] = [7, 3, 8]; // the engine compiles hot code again meanwhile
const [file, ...lengths] = process.argv.slice(2);
ort.env.wasm.numThreads = 1;
const [ours, theirs] = [await open(), await ort.InferenceSession.create(readFileSync(file))];

async function best(call, count) {
  let least = Infinity;
  for (let n = 0; n < count; n++) {
    const start = performance.now();
    await call();
    least = Math.min(least, performance.now() - start);
  }
  return least;
}

for (const length of lengths.map(Number)) {
  const row = (value) => new ort.Tensor(BigInt64Array.from({ length }, (_, n) => BigInt(value(n))), [1, length]);
  const feed = { input_ids: row((n) => 1000 + 97 * n), attention_mask: row(() => 1), token_type_ids: row(() => 0) };
  const given = Object.entries(feed).map(([name, x]) => [name, { data: x.data, shape: x.dims }]);
  const rivals = {
    snell: async () => ours.main(Object.fromEntries(given)).last_hidden_state.data,
    "onnxruntime-web": async () => (await theirs.run(feed)).last_hidden_state.data,
  };
  const [got, expected] = [await rivals.snell(), await rivals["onnxruntime-web"]()];
  if (!got.every((x, n) => Math.abs(x - expected[n]) < 1e-4)) throw new Error("the results differ");
  const times = Object.keys(rivals).map((name) => [name, []]);
  for (const call of Object.values(rivals)) await best(call, WARM_CALLS);
  for (let turn = 0; turn < TURNS; turn++)
    for (const [name, own] of times) own.push(await best(rivals[name], CALLS));
  const median = (own) => own.sort((a, b) => a - b)[TURNS >> 1];
  console.log(JSON.stringify(Object.fromEntries(times.map(([name, own]) => [name, median(own)]))));
}
