name: glm-5.3-flash
