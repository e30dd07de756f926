name: deepseek-v3.2
