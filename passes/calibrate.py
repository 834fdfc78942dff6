import torch
from fp4c.quantizer import quantize
from fp4c.operators import InputQuantizer
from fp4c.fitting.groups import QuantizedLayer
def calibrate(program, log):
    f=program.options.format
    for g in program.chosen:
        K=next(iter(g.layers.values())).weight.shape[1]
        ch=torch.cat([torch.arange(K),torch.arange(K)[:32]]).short()
        q=InputQuantizer(f,f.input_peaks,f.tensor_scale(torch.tensor(100.)),ch,torch.zeros(len(ch)).bfloat16(),torch.ones(len(ch)).bfloat16())
        for l in g.layers.values():
            w=l.weight.float()[:,ch.long()]/ch.long().bincount()[ch.long()]
            program.quantized[l.name]=QuantizedLayer(q,quantize(w,f.name),torch.ones(len(w)).bfloat16(),l.bias)
