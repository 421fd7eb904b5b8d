from support.frameworks import framework as framework
