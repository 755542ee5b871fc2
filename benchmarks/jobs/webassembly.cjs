// Times FOLDER's model.wasm and model.onnx in turns, and prints JSON.
// node webassembly.cjs PEER FOLDER ROUNDS WARM_SECONDS TURN_SECONDS, with PEER onnxruntime-web.
const fs = require("fs");

const [peer, folder, rounds, warmSeconds, turnSeconds] = process.argv.slice(2);
const read = (name) => fs.readFileSync(`${folder}/${name}`);
const { shape, x, outputs, arenaBytes } = JSON.parse(read("job.json"));
const median = (values) => values.sort((a, b) => a - b)[values.length >> 1];

async function ours(values) {
  const { memory, model_run } = (await WebAssembly.instantiate(read("model.wasm"))).instance.exports;
  const PAGE = 65536;
  const arena = PAGE * memory.grow(Math.ceil((arenaBytes + 4 * (values.length + outputs)) / PAGE));
  const input = new Float32Array(memory.buffer, arena + arenaBytes, values.length);
  const output = new Float32Array(memory.buffer, input.byteOffset + input.byteLength, outputs);
  return async () => {
    input.set(values);
    model_run(input.byteOffset, output.byteOffset, arena);
    return output.slice();
  };
}

async function theirs(values) {
  const ort = require(peer);
  ort.env.wasm.numThreads = 1;
  const session = await ort.InferenceSession.create(read("model.onnx"));
  const input = new ort.Tensor("float32", values, shape);
  return async () => (await session.run({ input })).output.data;
}

async function turn(run, seconds) {
  const times = [];
  for (const end = performance.now() + 1000 * seconds; !times.length || performance.now() < end; ) {
    const start = performance.now();
    await run();
    times.push((performance.now() - start) / 1000);
  }
  return median(times);
}

async function main() {
  const sides = [];
  for (const make of [ours, theirs]) {
    const run = await make(Float32Array.from(x));
    sides.push({ run, answer: Array.from(await run()), turns: [] });
    await turn(run, warmSeconds); // node optimises the code that proves to be hot.
  }
  for (let round = 0; round < rounds; round++)
    for (const { run, turns } of sides) turns.push(await turn(run, turnSeconds));
  console.log(JSON.stringify(sides.map(({ answer, turns }) => [answer, median(turns)])));
}

main();
