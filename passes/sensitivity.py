def sensitivity(program, log):
    for g in program.groups: g.damage = 1e-4
