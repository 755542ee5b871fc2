import { prepared } from "./pictures.js";

const [canvas, file, clear, dark, status, answers] = "canvas file clear dark status answers"
  .split(" ")
  .map((id) => document.getElementById(id));
const context = canvas.getContext("2d", { willReadFrequently: true });

async function load(name) {
  const response = await fetch(name);
  if (!response.ok) throw new Error(`${name}: ${response.status} ${response.statusText}`);
  return response;
}

status.textContent = "Loading the model…";
addEventListener("error", (event) => (status.textContent = event.message));
const model = await (await load("model.json")).json();
const { instance } = await WebAssembly.instantiate(await (await load("model.wasm")).arrayBuffer());
const { memory, pixels, classify } = instance.exports;

function showAnswers() {
  const picture = context.getImageData(0, 0, canvas.width, canvas.height);
  prepared(picture, model.preprocessing).forEach((plane, channel) =>
    new Uint8Array(memory.buffer, pixels()).set(plane, channel * plane.length),
  );
  const probabilities = new Float32Array(memory.buffer, classify(), model.class_names.length);
  const ranked = model.class_names
    .map((name, i) => ({ name, probability: probabilities[i] }))
    .sort((a, b) => b.probability - a.probability);
  answers.replaceChildren();
  for (const { name, probability } of ranked.slice(0, 5)) {
    const row = answers.insertRow();
    row.insertCell().textContent = name;
    row.insertCell().append(Object.assign(document.createElement("meter"), { value: probability }));
    row.insertCell().textContent = `${(100 * probability).toFixed(1)}%`;
  }
  status.textContent = "";
}

function startOver() {
  canvas.width = canvas.height = 280;
  context.fillStyle = dark.checked ? "black" : "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  file.value = "";
  answers.replaceChildren();
  status.textContent = "Draw something, or choose a picture.";
}

function drawTo(event) {
  const x = (event.offsetX * canvas.width) / canvas.clientWidth;
  context.lineTo(x, (event.offsetY * canvas.height) / canvas.clientHeight);
  context.stroke();
}

canvas.onpointerdown = (event) => {
  canvas.setPointerCapture(event.pointerId);
  context.strokeStyle = dark.checked ? "white" : "black";
  context.lineCap = context.lineJoin = "round";
  context.lineWidth = canvas.width / 12;
  context.beginPath();
  drawTo(event);
};
canvas.onpointermove = (event) => canvas.hasPointerCapture(event.pointerId) && drawTo(event);
canvas.onlostpointercapture = showAnswers;
clear.onclick = dark.onchange = startOver;
file.onchange = async () => {
  const [chosen] = file.files;
  if (!chosen) return;
  try {
    const picture = await createImageBitmap(chosen, { colorSpaceConversion: "none" });
    [canvas.width, canvas.height] = [picture.width, picture.height];
    context.drawImage(picture, 0, 0);
    showAnswers();
  } catch {
    startOver();
    status.textContent = `This browser cannot read ${chosen.name} as a picture.`;
  }
};
startOver();
