// For each dtype: its typed array, its name in safetensors, and the 32-bit array that holds it on the device.
const DTYPES = {
  bool: [Int8Array, "BOOL", Int32Array],
  uint8: [Uint8Array, "U8", Int32Array],
  uint16: [Uint16Array, "U16", Int32Array],
  uint32: [Uint32Array, "U32", Uint32Array],
  int8: [Int8Array, "I8", Int32Array],
  int16: [Int16Array, "I16", Int32Array],
  int32: [Int32Array, "I32", Int32Array],
  int64: [Int32Array, "I64", Int32Array],
  float32: [Float32Array, "F32", Float32Array],
};
// GPUBufferUsage and GPUMapMode, which are not globals outside a browser.
const MAP_READ = 1, COPY_SRC = 4, COPY_DST = 8, STORAGE = 128;

// Checks a tensor's values and copies them into 32-bit words.
function toWords(values, { name, dtype, shape }, label = name) {
  const [Expected, , Words] = DTYPES[dtype];
  const accepted = [Expected.name, ...({ int64: ["BigInt64Array"], bool: ["Uint8Array"], uint8: ["Uint8ClampedArray"] }[dtype] ?? [])];
  const given = values?.[Symbol.toStringTag] ?? (Array.isArray(values) ? "Array" : typeof values);
  if (!accepted.includes(given)) {
    throw new TypeError(`${label} is ${dtype}: pass ${accepted.join(" or ")}, not ${given}.`);
  }
  if (values.length !== PROGRAM.counts[name]) {
    throw new RangeError(`${label} has shape [${shape}]: pass ${PROGRAM.counts[name]} elements, not ${values.length}.`);
  }
  if (dtype === "bool") return Words.from(values, (value) => (value ? 1 : 0));
  if (given !== "BigInt64Array") return new Words(values);
  return Words.from(values, (value) => {
    if (BigInt.asIntN(32, value) !== value) throw new RangeError(`${label} holds ${value}, which does not fit in 32 bits.`);
    return Number(value);
  });
}

async function readBytes(source) {
  if (typeof source === "string" || source instanceof URL) source = await fetch(source);
  if (source?.ok === false) throw new Error(`Could not fetch the weights from ${source.url}: status ${source.status}.`);
  if (source?.arrayBuffer) source = await source.arrayBuffer();
  if (ArrayBuffer.isView(source)) return new Uint8Array(source.buffer, source.byteOffset, source.byteLength);
  if (source?.byteLength !== undefined) return new Uint8Array(source);
  throw new TypeError("Pass the weights as the bytes of a safetensors file, a Response, a Blob or a URL.");
}

// Returns a function from a weight's description to its words.
function openSafetensors(bytes) {
  let start, header;
  try {
    start = 8 + Number(new DataView(bytes.buffer, bytes.byteOffset, bytes.length).getBigUint64(0, true));
    header = new Map(Object.entries(JSON.parse(new TextDecoder().decode(bytes.subarray(8, start)))));
  } catch (cause) {
    throw new Error("The weights are not a safetensors file. Pass the file that was exported with this module.", { cause });
  }
  return (weight) => {
    const label = `The weight ${JSON.stringify(weight.id)}`;
    const [Native, code] = DTYPES[weight.dtype];
    const entry = header.get(weight.id);
    if (entry?.dtype !== code || `${entry.shape}` !== `${weight.shape}`) {
      const found = entry ? `${entry.dtype} [${entry.shape}]` : "nothing of that name";
      throw new Error(`${label} must be ${code} [${weight.shape}], but the file has ${found}. Export both again.`);
    }
    const Stored = weight.dtype === "int64" ? BigInt64Array : Native;
    // The copy aligns the data, which may start at any byte.
    const data = bytes.slice(start + entry.data_offsets[0], start + entry.data_offsets[1]);
    if (data.length !== PROGRAM.counts[weight.name] * Stored.BYTES_PER_ELEMENT) {
      throw new Error(`${label} is cut short. Download or export the weights again.`);
    }
    return toWords(new Stored(data.buffer), weight, label);
  };
}

// WebGPU reports errors on the side and carries on, which would leave outputs of zeros.
async function guarded(device, work) {
  const kinds = ["validation", "out-of-memory", "internal"];
  kinds.forEach((kind) => device.pushErrorScope(kind));
  try {
    return work();
  } finally {
    const error = (await Promise.all(kinds.map(() => device.popErrorScope()))).find(Boolean);
    if (error) throw new Error(`WebGPU refused the program: ${error.message}`);
  }
}

function prepare(device, readWeight) {
  const limit = Math.min(device.limits.maxStorageBufferBindingSize, device.limits.maxBufferSize);
  const create = (name, usage) => {
    const size = 4 * Math.max(PROGRAM.counts[name], 1);
    if (size > limit) {
      throw new RangeError(`${name} needs ${size} bytes and the device allows ${limit}. ` +
        "Request a device with higher maxStorageBufferBindingSize and maxBufferSize limits, or use smaller inputs.");
    }
    return device.createBuffer({ label: name, size, usage });
  };
  const buffers = new Map(Object.keys(PROGRAM.counts).map((name) => [name, create(name, STORAGE | COPY_SRC | COPY_DST)]));
  for (const weight of PROGRAM.weights) device.queue.writeBuffer(buffers.get(weight.name), 0, readWeight(weight));
  const pipelines = new Map(Object.entries(SHADERS).map(([label, code]) => {
    const module = device.createShaderModule({ label, code });
    return [label, device.createComputePipeline({ label, layout: "auto", compute: { module, entryPoint: "main" } })];
  }));
  const steps = PROGRAM.steps.map(({ kernel, args, groups }) => {
    const pipeline = pipelines.get(kernel);
    const entries = args.map((name, binding) => ({ binding, resource: { buffer: buffers.get(name) } }));
    return { pipeline, groups, bindings: device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries }) };
  });
  const readbacks = [{ name: "status", dtype: "uint32" }, ...PROGRAM.outputs]
    .map((tensor) => ({ ...tensor, staging: create(tensor.name, MAP_READ | COPY_DST) }));
  return { buffers, steps, readbacks };
}

async function execute(device, { buffers, steps, readbacks }, inputs) {
  await guarded(device, () => {
    PROGRAM.inputs.forEach(({ name }, number) => device.queue.writeBuffer(buffers.get(name), 0, inputs[number]));
    const encoder = device.createCommandEncoder();
    encoder.clearBuffer(buffers.get("status"));
    const pass = encoder.beginComputePass();
    for (const { pipeline, bindings, groups } of steps) {
      pass.setPipeline(pipeline);
      pass.setBindGroup(0, bindings);
      pass.dispatchWorkgroups(...groups);
    }
    pass.end();
    for (const { name, staging } of readbacks) encoder.copyBufferToBuffer(buffers.get(name), 0, staging, 0, staging.size);
    device.queue.submit([encoder.finish()]);
  });
  const [[status], ...outputs] = await Promise.all(readbacks.map(async ({ name, dtype, staging }) => {
    const [Result, , Words] = DTYPES[dtype];
    await staging.mapAsync(MAP_READ);
    const values = new Result(new Words(staging.getMappedRange(), 0, PROGRAM.counts[name]));
    staging.unmap();
    return values;
  }));
  const faults = PROGRAM.faults.filter(([bit]) => status & bit).map(([, message]) => message);
  if (faults.length) throw new RangeError(`The model has no result for these inputs: ${faults.join(", and ")}.`);
  return outputs;
}

export default {
  // Resolves to an async function from typed arrays to a list of typed arrays.
  async load(device, weights) {
    const readWeight = PROGRAM.weights.length ? openSafetensors(await readBytes(weights)) : null;
    const prepared = await guarded(device, () => prepare(device, readWeight));
    let previous = Promise.resolve();
    return async (...inputs) => {
      if (inputs.length !== PROGRAM.inputs.length) {
        throw new TypeError(`The model takes ${PROGRAM.inputs.length} typed arrays, not ${inputs.length}.`);
      }
      const words = inputs.map((values, number) => toWords(values, PROGRAM.inputs[number]));
      // Calls share the buffers, so each waits for the one before.
      const result = previous.then(() => execute(device, prepared, words));
      previous = result.catch(() => {});
      return result;
    };
  },
};
