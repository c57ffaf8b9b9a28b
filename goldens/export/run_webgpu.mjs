// node run_webgpu.mjs PACKAGE_URL [FOLDER ARRAY_TYPE...]
// Runs FOLDER/net.mjs from the files input0, ... to output0, .... Without a folder, only checks for a device.
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";

const [packageUrl, folder, ...arrayTypes] = process.argv.slice(2);
let device;
try {
  const { create } = await import(packageUrl);
  // Dawn crashes if this object is collected while its device is in use.
  globalThis.gpu = create([]);
  const adapter = await globalThis.gpu.requestAdapter();
  if (!adapter) throw new Error("There is no WebGPU adapter.");
  const { maxBufferSize, maxStorageBufferBindingSize } = adapter.limits;
  device = await adapter.requestDevice({ requiredLimits: { maxBufferSize, maxStorageBufferBindingSize } });
  if (folder) {
    const { default: program } = await import(pathToFileURL(join(folder, "net.mjs")));
    const net = await program.load(device, readFileSync(join(folder, "net.safetensors")));
    const read = (type, number) => new globalThis[type](new Uint8Array(readFileSync(join(folder, `input${number}`))).buffer);
    const outputs = await net(...arrayTypes.map(read));
    outputs.forEach((values, number) => writeFileSync(join(folder, `output${number}`), values));
  }
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}
device?.destroy();
// A live Dawn instance would keep Node running.
process.exit();
